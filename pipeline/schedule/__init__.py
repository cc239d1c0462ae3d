"""Files for cron, systemd and Kubernetes."""
