// The official TypeScript SDK. It builds a server for each request, so all that can be made once is.
import { randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { NodeStreamableHTTPServerTransport, toNodeHandler } from "@modelcontextprotocol/node";
import { McpServer, ResourceTemplate, completable, createMcpHandler } from "@modelcontextprotocol/server";
import { serveStdio } from "@modelcontextprotocol/server/stdio";
import { importSPKI, jwtVerify } from "jose";
import { createClient } from "redis";
import { z } from "zod";

// These mirror shape.py; the client's checks fail if they drift.
const shape = JSON.parse(process.env.BENCH_SHAPE);
const CHANNEL = "bench:v1";
const CLAIMS = { issuer: "https://issuer.example", audience: "https://bench.example/mcp", algorithms: ["RS256"] };
const CITIES = ["Lagos", "Lima", "Lisbon", "London", "Oslo"];
const TEXT = Buffer.alloc(shape.text_bytes, 'A "quoted" line of text.\n').toString();
const BLOB = Buffer.alloc(shape.blob_bytes).map((_, index) => index);

const plain = { mimeType: "text/plain" };
const binary = { mimeType: "application/octet-stream" };
const readDoc = (uri) => ({ contents: [{ uri: uri.href, ...plain, text: TEXT }] });
const readItem = (uri, { id }) => ({ contents: [{ uri: uri.href, ...plain, text: `Item ${id}` }] });
const readBlob = (uri) => ({ contents: [{ uri: uri.href, ...binary, blob: BLOB.toString("base64") }] });
const template = (pattern) => new ResourceTemplate(pattern, { list: undefined });
const times = (length, make) => Array.from({ length }, (_, n) => make(n));
const resources = [
  ["item", template("bench://items/{id}"), plain, readItem],
  ...times(shape.resources, (n) => [`doc${n}`, `bench://docs/${n}`, plain, readDoc]),
  ...times(shape.templates, (n) => [`t${n}`, template(`bench://tables/t${n}/{id}`), plain, readItem]),
  ...(BLOB.length ? [["blob", "bench://blob", binary, readBlob]] : []),
];

const city = completable(z.string(), (typed) => CITIES.filter((name) => name.startsWith(typed)));
const tripConfig = { argsSchema: z.object({ city }) };
const trip = ({ city }) => ({
  messages: [{ role: "user", content: { type: "text", text: `Plan a trip to ${city}` } }],
});
const addConfig = { inputSchema: z.object({ a: z.int(), b: z.int() }), outputSchema: z.object({ sum: z.int() }) };
const add = ({ a, b }) => {
  const structuredContent = { sum: a + b };
  return { content: [{ type: "text", text: JSON.stringify(structuredContent) }], structuredContent };
};

function build() {
  const capabilities = { resources: { subscribe: true, listChanged: true } };
  const server = new McpServer({ name: "Bench", version: "1" }, { capabilities });
  for (const resource of resources) server.registerResource(...resource);
  server.registerPrompt("trip", tripConfig, trip);
  server.registerTool("add", addConfig, add);
  return server;
}

async function stateless() {
  const handler = createMcpHandler(build, { responseMode: "json", maxSubscriptions: 1_000_000 });
  const redis = await createClient({ url: process.env.MCP_REDIS_URL }).connect();
  await redis.subscribe(CHANNEL, (message) => {
    for (const uri of message.split("\n")) handler.notify.resourceUpdated(uri);
  });
  return toNodeHandler(handler);
}

// A session keeps its server, which is the SDK's fastest way to answer an `initialize` client.
function withSessions() {
  const sessions = new Map();
  return async (request, response, body) => {
    let transport = sessions.get(request.headers["mcp-session-id"]);
    if (!transport) {
      transport = new NodeStreamableHTTPServerTransport({
        sessionIdGenerator: randomUUID,
        enableJsonResponse: true,
        onsessioninitialized: (id) => sessions.set(id, transport),
      });
      await build().connect(transport);
    }
    await transport.handleRequest(request, response, body);
  };
}

async function serveHttp(port) {
  const handle = shape.sessions ? withSessions() : await stateless();
  const key = shape.jwt && (await importSPKI(process.env.BENCH_PUBLIC_KEY, "RS256"));
  createServer((request, response) => {
    const chunks = [];
    request.on("data", (chunk) => chunks.push(chunk));
    request.on("end", async () => {
      if (key) {
        try {
          const token = request.headers.authorization.slice("Bearer ".length);
          const { payload } = await jwtVerify(token, key, CLAIMS);
          request.auth = { token, clientId: payload.sub, scopes: [], expiresAt: payload.exp };
        } catch {
          return response.writeHead(401).end();
        }
      }
      // A body that is already parsed spares the SDK its own, slower, read.
      handle(request, response, JSON.parse(Buffer.concat(chunks.splice(0))));
    });
  }).listen({ port, host: "127.0.0.1", backlog: 2048 });
}

if (shape.transport === "stdio") serveStdio(build);
else await serveHttp(Number(process.argv[2]));
