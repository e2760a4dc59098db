"""Energy measurement and power limits, on Zeus."""
