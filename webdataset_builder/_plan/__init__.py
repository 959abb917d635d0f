"""What a load decides once: the `Plan`, and how options become one. No I/O."""
