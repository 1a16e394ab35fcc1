"""What the guest does with the user's project: it reads instructions, and takes in commits."""
