"""The rules on addresses, as plain functions. Nothing here opens a socket."""

from vllm_plugin_lowbit.serving.requests.addresses import is_loopback, is_public

PRIVATE = """
    127.0.0.1 127.9.9.9 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1
    100.100.100.200 192.0.0.192 168.63.129.16 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255
    :: ::1 fe80::1 fe80::1%eth0 fd00:ec2::254 fec0::1 ff02::1 ff0e::1 ::127.0.0.1 ::ffff:127.0.0.1
    ::ffff:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1:: 2001::1 2001:db8::1
"""
PUBLIC = "8.8.8.8 172.32.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::8.8.8.8 2002:808:808::"


def test_only_the_internets_addresses_are_public():
    assert list(filter(is_public, f"{PRIVATE} {PUBLIC}".split())) == PUBLIC.split()


def test_only_this_machines_names_are_loopback():
    own = ["localhost", "LocalHost.", "app.localhost", "127.0.0.2", "::1", "::ffff:127.0.0.1"]
    others = ["", "0.0.0.0", "localhost.example", "notlocalhost", "127.0.0.1.example", "10.0.0.1"]
    assert list(filter(is_loopback, own + others)) == own
