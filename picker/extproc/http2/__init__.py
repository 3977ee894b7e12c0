"""A small gRPC server on asyncio, for ext-proc and health alone. Far cheaper than grpcio."""
