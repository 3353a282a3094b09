"""Pixels: images, thermal levels, video, live cameras, registration and drawing."""
