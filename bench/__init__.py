"""`make bench`: fumehood beside its peers, with the default lockdown and durability on."""
