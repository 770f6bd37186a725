"""Finding the group's store, this worker's place in the group, and its devices."""
