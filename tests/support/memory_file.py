"""Bytes that a format can read as if they were a shard."""

from hf_shardsafe.storage.shard import Shard


class Memory:
    def __init__(self, data, name="memory.tar"):
        self.data, self.size, self.shard = data, len(data), Shard(name)

    def read(self, offset, size):
        return self.data[offset : offset + size]

    def check(self):
        pass

    def close(self):
        pass
