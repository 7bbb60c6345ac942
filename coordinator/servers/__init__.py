"""Embedded Redis, PostgreSQL and Garage on loopback, used unless external servers are configured."""
