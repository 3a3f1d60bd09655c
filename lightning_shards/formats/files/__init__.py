"""Files that are each a record, such as images, audio and video."""
