"""The processes of a run: ranks, signals, the watchdog and ZeRO's configuration."""
