"""Adds a row for each request: to a table in memory, and to a file in a transaction that stays open."""

import os
import sqlite3
from http.server import BaseHTTPRequestHandler, HTTPServer

db = sqlite3.connect("ledger.db")
db.executescript("""
    pragma journal_mode = wal;
    pragma mmap_size = 100000000;
    attach ':memory:' as memory;
    create table main.rows (data);
    create table memory.rows (data);
""")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        data = os.urandom(1 << 20)
        db.execute("insert into main.rows values (?)", [data])
        db.execute("insert into memory.rows values (?)", [data])
        if self.path == "/commit":
            db.commit()
        (equal,) = db.execute("select count(*) from main.rows join memory.rows using (data)").fetchone()
        (verdict,) = db.execute("pragma integrity_check").fetchone()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{equal} {verdict}".encode())


HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
