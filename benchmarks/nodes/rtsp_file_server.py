"""Serves an H.264 MP4 file over RTSP on loopback, and prints the URL. Run it with the system's Python."""

import os
import sys
import threading

import gi

gi.require_versions(dict.fromkeys(("Gst", "GstRtsp", "GstRtspServer"), "1.0"))
from gi.repository import GLib, Gst, GstRtsp, GstRtspServer  # noqa: E402

Gst.init(None)
factory = GstRtspServer.RTSPMediaFactory()
factory.set_launch(f'filesrc location="{sys.argv[1]}" ! qtdemux ! h264parse ! rtph264pay name=pay0 config-interval=-1')
factory.set_protocols(GstRtsp.RTSPLowerTrans.TCP)
server = GstRtspServer.RTSPServer(address="127.0.0.1", service="0")
server.get_mount_points().add_factory("/stream", factory)
server.attach(None)
print(f'"rtsp://127.0.0.1:{server.get_bound_port()}/stream"', flush=True)
threading.Thread(target=GLib.MainLoop().run, daemon=True).start()
sys.stdin.read()
os._exit(0)
