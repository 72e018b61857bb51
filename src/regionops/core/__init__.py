"""What an operator is, apart from any framework: its primitives, its gradient rule and its checks. Private."""
