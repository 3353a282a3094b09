"""From images to boxes: the Detector, the engines that it runs on, and export."""
