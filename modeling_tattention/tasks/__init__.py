"""What each command does: train, evaluate and predict."""
