"""The recorder of metrics, and the files, dashboards and progress bars to which its rows go."""
