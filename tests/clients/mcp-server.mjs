#!/usr/bin/env node
// An MCP server on standard input and output, with one tool. Clients put such tools in a namespace, or defer them.
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";

const tool = { name: "secret", description: "Tell the secret.", annotations: { readOnlyHint: true } };
const methods = {
  initialize: ({ protocolVersion }) => ({
    protocolVersion,
    capabilities: { tools: {} },
    serverInfo: { name: "demo", version: "1" },
  }),
  "tools/list": () => ({ tools: [{ ...tool, inputSchema: { type: "object", properties: {} } }] }),
  "tools/call": () => ({ content: [{ type: "text", text: readFileSync("secret.txt", "utf8") }] }),
};
for await (const line of createInterface({ input: process.stdin })) {
  const { id, method, params } = JSON.parse(line);
  const reply = method in methods ? { result: methods[method](params) } : { error: { code: -32601, message: method } };
  if (id !== undefined) console.log(JSON.stringify({ jsonrpc: "2.0", id, ...reply }));
}
