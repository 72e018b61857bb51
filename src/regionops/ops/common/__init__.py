"""What the operators that pool boxes from a map have in common."""
