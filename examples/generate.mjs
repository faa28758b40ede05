// Continues a prompt with an exported language model, always taking the likeliest token.
//
//     npm install onnxruntime-node @huggingface/tokenizers
//     node generate.mjs FOLDER "The prompt" [NEW_TOKENS]

import { readFileSync } from "node:fs";
import { join } from "node:path";
import { Tokenizer } from "@huggingface/tokenizers";
import { InferenceSession, Tensor } from "onnxruntime-node";

const [folder, prompt = "", newTokens = 50] = process.argv.slice(2);
const read = (name) => JSON.parse(readFileSync(join(folder, name), "utf8"));
const about = read("export.json");
if (about.format_version !== 1 || about.kind !== "language") throw new Error("needs a language model of format 1");

const graph = about.graphs.model;
const session = await InferenceSession.create(join(folder, graph.file));
const tokenizer = new Tokenizer(read(about.tokenizer.file), { clean_up_tokenization_spaces: false });
const integers = (values, shape) => new Tensor("int64", BigInt64Array.from(values, BigInt), shape);

const state = {};
for (const [name, { type, shape }] of Object.entries(graph.state)) {
  const sizes = shape.map((size) => (size === "past" ? 0 : size));
  state[name] = new Tensor(type, Array(sizes.reduce((a, b) => a * b)).fill(0), sizes);
}

const ids = [...about.opening_ids, ...tokenizer.encode(prompt, { add_special_tokens: false }).ids];
if (ids.length === 0) ids.push(about.separator_id);
const end = Math.min(ids.length + Number(newTokens), about.any_length ? Infinity : about.context_length + 1);
let position = 0;
while (ids.length < end) {
  const unread = ids.slice(position, position + 512);
  const outputs = await session.run({
    input_ids: integers(unread, [1, unread.length]),
    position: integers([position], []),
    num_logits: integers([1], []),
    ...state,
  });
  for (const name in state) state[name] = outputs[graph.state[name].output];
  if ((position += unread.length) < ids.length) continue;
  const next = outputs.logits.data.reduce((best, score, id, scores) => (score > scores[best] ? id : best), 0);
  if (about.stop_ids.includes(next)) break;
  ids.push(next);
}
console.log(tokenizer.decode(ids, { skip_special_tokens: true }));
