"""Routes that look at the server and inside the model."""
