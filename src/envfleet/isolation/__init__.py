"""What keeps one box from touching another, of whatever kind they are: cgroups and networks."""
