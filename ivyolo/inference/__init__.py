"""What the Detector runs on: from a batch of packed images to boxes in the network's pixels."""
