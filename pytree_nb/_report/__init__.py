"""The browser as one HTML file, whose replies are worked out beforehand. `entry` writes it."""
