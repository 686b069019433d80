"""The chores of the extras: whatever a script needs that is not its lesson."""
