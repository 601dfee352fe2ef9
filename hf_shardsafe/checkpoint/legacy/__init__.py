"""States of earlier versions."""
