// client.mjs URL legacy|auto URI COMMAND...: read URI and subscribe to it, run COMMAND twice, and print what was heard.
import { execFile } from "node:child_process";
import { promisify } from "node:util";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";

const [url, mode, uri, command, ...commandArguments] = process.argv.slice(2);
const client = new Client({ name: "check", version: "1" }, { versionNegotiation: { mode } });
let hear;
const nextUpdate = () => new Promise((resolve) => (hear = resolve));
client.setNotificationHandler("notifications/resources/updated", ({ params }) => hear?.(params.uri));

await client.connect(new StreamableHTTPClientTransport(new URL(url)));
const { contents } = await client.readResource({ uri });
await (mode === "legacy" ? client.subscribeResource({ uri }) : client.listen({ resourceSubscriptions: [uri] }));
// A session's stream may announce a subscription once as it opens, so one update would prove nothing.
const heard = [];
while (heard.length < 2) {
  const [update] = await Promise.all([nextUpdate(), promisify(execFile)(command, commandArguments)]);
  heard.push(update);
}
console.log(JSON.stringify({ version: client.getNegotiatedProtocolVersion(), read: contents[0].text, heard }));
await client.close();
