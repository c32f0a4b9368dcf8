// A server with no handler for TERM and no timeout of its own: node abrupt.js PROTOCOL [PATH]
// In each protocol it can stop in the middle of an exchange until the test opens its gate.
const crypto = require("crypto");
const fs = require("fs");
const http = require("http");
const http2 = require("http2");
const https = require("https");
const net = require("net");
const readline = require("readline");
const { setTimeout: sleep } = require("timers/promises");

const { TEST_ROOT, PORT } = process.env;
const [protocol, path] = process.argv.slice(2);
const hello = `${process.pid}-${Date.now()}\nhello\n`;

async function hold() {
  fs.appendFileSync(`${TEST_ROOT}/journal`, `${process.pid} hold\n`);
  while (!fs.existsSync(`${TEST_ROOT}/gate`)) await sleep(20);
}

async function answer(request, response) {
  const [, route, argument] = request.url.split("/");
  await new Promise((resolve) => request.resume().on("end", resolve));
  switch (route) {
    case "peer":
      return response.end(`${request.socket.remoteAddress}:${request.socket.remotePort}\n`);
    case "request":
      return response.end(JSON.stringify({ headers: request.headers, bytes: request.socket.bytesRead }));
    case "hold":
      await hold();
      break;
    case "hints":
      response.writeEarlyHints({ link: "</style.css>; rel=preload; as=style" });
      await hold();
      break;
    case "events":
      response.writeHead(200, { "Content-Type": "text/event-stream" });
      response.write("data: first\n\n");
      await hold();
      return response.end("data: last\n\n");
    case "ask":
      await hold();
      return http
        .get({ host: "127.0.0.1", port: argument, agent: false }, (other) => other.pipe(response))
        .on("error", (error) => response.writeHead(500).end(error.message));
  }
  response.end(hello);
}

const NORMAL_CLOSURE = [1000 >> 8, 1000 & 255];

// Answers the first message with two text frames, and closes.
function upgrade(request, socket) {
  const key = request.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
  const accept = crypto.createHash("sha1").update(key).digest("base64");
  const frame = (opcode, text) => Buffer.from([0x80 | opcode, text.length, ...Buffer.from(text)]);
  socket.on("error", () => {});
  socket.write(
    "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n" +
      `Sec-WebSocket-Accept: ${accept}\r\n\r\n`,
  );
  socket.once("data", async () => {
    socket.write(frame(1, "working"));
    await hold();
    socket.end(Buffer.concat([frame(1, hello), frame(8, NORMAL_CLOSURE)]));
  });
}

// The reply to a message has two lines, and the second comes when the message is stored.
async function smtp(socket) {
  let inMessage = false;
  socket.write("220 localhost\r\n");
  for await (const line of readline.createInterface({ input: socket })) {
    if (inMessage && line === ".") {
      inMessage = false;
      socket.write("250-storing\r\n");
      await hold();
      socket.write("250 stored\r\n");
    } else if (line === "QUIT") {
      socket.end("221 bye\r\n");
    } else if (!inMessage) {
      inMessage = line === "DATA";
      socket.write(inMessage ? "354 go on\r\n" : "250 ok\r\n");
    }
  }
}

const patient = { keepAliveTimeout: 0, headersTimeout: 0, requestTimeout: 0 };
const tls = () => ({ key: fs.readFileSync("key.pem"), cert: fs.readFileSync("cert.pem") });
const servers = {
  http: () => http.createServer(patient, answer).on("upgrade", upgrade),
  https: () => https.createServer({ ...patient, ...tls() }, answer),
  h2: () => http2.createSecureServer(tls(), answer),
  h2c: () => http2.createServer(answer),
  smtp: () => net.createServer(smtp),
};
servers[protocol]().listen(path ? { path } : { port: PORT, host: "0.0.0.0" });
