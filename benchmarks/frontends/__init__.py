"""The benchmark of servers: contenders on scripted engines, the loads that they get, and the tables."""
