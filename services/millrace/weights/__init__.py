"""Weight versions, from the learner to the engines over gRPC."""
