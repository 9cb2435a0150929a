"""Stock configs of seven toolboxes, stopped and resumed. Runs in the `zoo` stack's Python."""
