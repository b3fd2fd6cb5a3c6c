"""The device side of adb's wire protocol: the handshake, `shell` and `sync`."""

import queue
import socket
import struct
import threading
from contextlib import suppress

HEADER = struct.Struct("<4s5I")
VERSION = 0x01000001
MAX_PAYLOAD = 256 * 1024
BANNER = b"device::ro.product.model=Test_Phone;features=shell_v2"
STDOUT, EXIT = 1, 3


class Stream:
    """One service that the host opened."""

    def __init__(self, link, host_id):
        self.link, self.id = link, host_id
        self.incoming = queue.Queue()
        self.acknowledged = threading.Semaphore(0)
        self.buffer = b""

    def read(self, size):
        while len(self.buffer) < size:
            if (data := self.incoming.get()) is None:
                raise ConnectionError
            self.buffer += data
        data, self.buffer = self.buffer[:size], self.buffer[size:]
        return data

    def write(self, data):
        self.link.send(b"WRTE", self.id, self.id, data)
        self.acknowledged.acquire()

    def end(self):
        self.incoming.put(None)
        self.acknowledged.release(1000)


class Link:
    """One connection from the adb server."""

    def __init__(self, phone, connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.phone, self.connection = phone, connection
        self.streams = {}
        self.sending = threading.Lock()

    def send(self, command, first, second, data=b""):
        magic = int.from_bytes(command, "little") ^ 0xFFFFFFFF
        header = HEADER.pack(command, first, second, len(data), sum(data), magic)
        with self.sending:
            if self.connection.fileno() < 0:
                raise ConnectionError
            self.connection.sendall(header + data)

    def drop(self):
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def serve(self):
        with self.connection, self.connection.makefile("rb") as wire, suppress(OSError):
            while len(header := wire.read(HEADER.size)) == HEADER.size:
                command, host_id, _, size, _, _ = HEADER.unpack(header)
                self.handle(command, host_id, wire.read(size))
        for stream in self.streams.values():
            stream.end()

    def handle(self, command, host_id, data):
        if self.phone.state == "unauthorized":
            # Ask for another key until the host offers its public one, which nobody accepts.
            if command == b"CNXN" or (command == b"AUTH" and host_id == 2):
                self.send(b"AUTH", 1, 0, bytes(20))
        elif command == b"CNXN" and self.phone.state == "device":
            self.send(b"CNXN", VERSION, MAX_PAYLOAD, BANNER)
        elif command == b"OPEN":
            stream = self.streams[host_id] = Stream(self, host_id)
            self.send(b"OKAY", host_id, host_id)
            service = data.rstrip(b"\0").decode()
            threading.Thread(target=self.run, args=(service, stream), daemon=True).start()
        elif stream := self.streams.get(host_id):
            if command == b"WRTE":
                stream.incoming.put(data)
                self.send(b"OKAY", host_id, host_id)
            elif command == b"OKAY":
                stream.acknowledged.release()
            elif command == b"CLSE":
                self.streams.pop(host_id).end()

    def run(self, service, stream):
        kind, _, script = service.partition(":")
        try:
            if kind == "sync":
                self.sync(stream)
            else:
                status, output = self.phone.shell(script)
                stream.write(struct.pack("<BI", STDOUT, len(output)) + output)
                stream.write(struct.pack("<BIB", EXIT, 1, status))
        except ConnectionError:
            pass
        finally:
            # Also after a fault of this phone's own, or the client would wait for ever.
            with suppress(OSError):
                self.send(b"CLSE", stream.id, stream.id)

    def sync(self, stream):
        while (request := struct.unpack("<4sI", stream.read(8)))[0] != b"QUIT":
            argument = stream.read(request[1]).decode()
            {b"STAT": self.stat, b"SEND": self.receive, b"RECV": self.give}[request[0]](
                stream, argument
            )

    def stat(self, stream, name):
        path = self.phone.path(name)
        mode, size = (path.stat().st_mode, path.stat().st_size) if path.exists() else (0, 0)
        stream.write(struct.pack("<4s3I", b"STAT", mode, size, 0))

    def receive(self, stream, name_and_mode):
        path = self.phone.path(name_and_mode.rpartition(",")[0])
        self.phone.pushed.append(path.name)
        # Unlike adbd, this keeps what has arrived when the link drops, which is the worst case.
        with path.open("wb") as file:
            while (chunk := struct.unpack("<4sI", stream.read(8)))[0] == b"DATA":
                file.write(self.phone.on_data(path.name, stream.read(chunk[1])))
        stream.write(struct.pack("<4sI", b"OKAY", 0))

    def give(self, stream, name):
        with self.phone.path(name).open("rb") as file:
            while data := file.read(64 * 1024):
                stream.write(struct.pack("<4sI", b"DATA", len(data)) + data)
        stream.write(struct.pack("<4sI", b"DONE", 0))
