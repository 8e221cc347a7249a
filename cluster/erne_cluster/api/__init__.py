"""The gRPC and OpenAI APIs, over one internal request type."""
