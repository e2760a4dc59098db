"""The little that several folders share."""
