"""The commands, programs and transfers that the guest runs."""
