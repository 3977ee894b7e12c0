"""Default ports. The picker's are upstream's, so that its charts and probes work unchanged."""

GATEWAY = 8080
EXT_PROC = 9002
HEALTH = 9003
METRICS = 9090
