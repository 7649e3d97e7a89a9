"""The traced model: its ATen graph, its layers and their channel dependencies."""
