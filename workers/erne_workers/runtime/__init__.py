"""Running a step plan on the devices of one replica."""
