"""The picker's own router in virtual time, in front of simulated pods."""
