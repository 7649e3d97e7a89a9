"""RUN directories, and the resumable execution of their training rounds."""
