const http = require("http");

// Pids come round again in a long flood.
const instance = `${process.pid}-${Date.now()}`;

http
  .createServer((request, response) => response.end(`${instance}\nhello\n`))
  .listen(@PORT@, process.env.HOST);

process.on("SIGTERM", () => process.exit());
