"""The engine process, and its supervisor in the API process."""
