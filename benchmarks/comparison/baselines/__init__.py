"""The systems that gradchord is compared with. All use the same training step."""
