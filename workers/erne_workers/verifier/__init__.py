"""The role that schedules requests, runs the target and decides the text."""
