#!/usr/bin/env node
// The Vercel AI SDK's tool loop, with its defaults. agents.py runs it.
import { execSync } from "node:child_process";
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [baseURL, protocol, mode, prompt] = process.argv.slice(2);

let references = 0;
const counting = (url, request) => {
  references += request.body.split('"item_reference"').length - 1;
  return fetch(url, request);
};
const options = { baseURL, apiKey: "dummy", fetch: counting };
const openai = createOpenAI(options);
const provider = { responses: openai, chat: openai.chat, messages: createAnthropic(options) }[protocol];

const shell = tool({
  description: "Run a command.",
  inputSchema: z.object({ command: z.string() }),
  execute: ({ command }) => execSync(command, { encoding: "utf8" }),
});
const generate = mode === "streamed" ? streamText : generateText;
const result = await generate({ model: provider("local"), prompt, tools: { shell }, stopWhen: stepCountIs(5) });
console.log(await result.text);
if (protocol === "responses" && !references) throw new Error("No item_reference was sent, so none was tested.");
