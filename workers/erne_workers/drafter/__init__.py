"""The role that turns the target's features into draft trees."""
