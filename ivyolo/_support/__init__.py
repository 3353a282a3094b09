"""What every folder may use: files, text, progress bars, prefetching and devices."""
