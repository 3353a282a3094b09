"""Result files: a detector's boxes with their scores, as ``eval`` and ``predict`` write them."""
