"""The little of IPv4, TCP and UDP that a gateway reads and writes. Pure."""

import socket
import struct
from typing import NamedTuple

TCP, UDP = socket.IPPROTO_TCP, socket.IPPROTO_UDP
UDP_HEADERS = 28
_SHORTEST = {TCP: 20, UDP: 8}
_SYN, _ACK = 0x02, 0x10
_FRAGMENT = 0x3FFF


class Ends(NamedTuple):
    """The two ends of a connection, as its first packet names them."""

    protocol: int
    source: str
    source_port: int
    target: str
    target_port: int


def ends_of(packet: bytes) -> Ends | None:
    """None for anything but a whole TCP or UDP packet of IPv4."""
    if len(packet) < UDP_HEADERS or packet[0] >> 4 != 4 or int.from_bytes(packet[6:8]) & _FRAGMENT:
        return None
    start, protocol = _header_size(packet), packet[9]
    if protocol not in _SHORTEST or start < 20 or len(packet) < start + _SHORTEST[protocol]:
        return None
    source_port, target_port = struct.unpack_from("!HH", packet, start)
    return Ends(protocol, socket.inet_ntoa(packet[12:16]), source_port, socket.inet_ntoa(packet[16:20]), target_port)


def opening_number(packet: bytes) -> int | None:
    """The sequence number of a TCP packet that asks for a new connection, or None for any other."""
    start = _header_size(packet)
    return int.from_bytes(packet[start + 4 : start + 8]) if packet[start + 13] & (_SYN | _ACK) == _SYN else None


def turned_back(packet: bytes, source_port: int, target_port: int) -> bytearray:
    """A TCP packet with its addresses swapped, and these ports. The swap changes neither checksum."""
    start, turned = _header_size(packet), bytearray(packet)
    turned[12:20] = packet[16:20] + packet[12:16]
    old_source, old_target, checksum = struct.unpack_from("!HH12xH", packet, start)
    struct.pack_into("!HH", turned, start, source_port, target_port)
    # A checksum is minus the sum of the packet's 16-bit words, modulo 0xFFFF.
    struct.pack_into(
        "!H", turned, start + 16, (checksum + old_source + old_target - source_port - target_port) % 0xFFFF
    )
    return turned


def udp_data(packet: bytes) -> bytes:
    """What a UDP packet carries."""
    return packet[_header_size(packet) + 8 :]


def udp_reply(ends: Ends, data: bytes) -> bytes:
    """A UDP packet from the target of `ends` to its source. IPv4 lets it go without a checksum of its data."""
    addresses = socket.inet_aton(ends.target) + socket.inet_aton(ends.source)
    header = bytearray(struct.pack("!BxH4xBB2x8s", 0x45, UDP_HEADERS + len(data), 64, UDP, addresses))
    struct.pack_into("!H", header, 10, -sum(struct.unpack("!10H", header)) % 0xFFFF)
    return bytes(header) + struct.pack("!HHH2x", ends.target_port, ends.source_port, 8 + len(data)) + data


def _header_size(packet: bytes) -> int:
    return (packet[0] & 0x0F) * 4
