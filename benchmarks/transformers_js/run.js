// Generates text or transcribes a clip with stock transformers.js, from a directory that onnxpress wrote.
//
// npm install --prefix benchmarks/transformers_js --ignore-scripts --no-package-lock
// node benchmarks/transformers_js/run.js DIRECTORY --prompt "What is the capital of France?" --expect Paris
// node benchmarks/transformers_js/run.js DIRECTORY --audio CLIP.wav --expect password
//
// Repeat --prompt or --audio for a batch. The exit code is 1 if an output lacks the text of its --expect.

import { readFile } from "node:fs/promises";
import path from "node:path";
import { parseArgs } from "node:util";

import { AutoConfig, env, pipeline } from "@huggingface/transformers";
import wavefile from "wavefile";

const SAMPLE_RATE = 16000;

async function readAudio(file) {
  const wave = new wavefile.WaveFile(await readFile(file));
  wave.toBitDepth("32f");
  wave.toSampleRate(SAMPLE_RATE);
  const samples = wave.getSamples(false, Float32Array);
  return Array.isArray(samples) ? samples[0] : samples;
}

async function transcribeClips(directory, files, options) {
  const transcriber = await pipeline("automatic-speech-recognition", directory, { dtype: "fp32" });
  const outputs = await transcriber(await Promise.all(files.map(readAudio)), options);
  return outputs.map((output) => output.text);
}

async function generateTexts(directory, prompts, options) {
  const { is_encoder_decoder: isEncoderDecoder } = await AutoConfig.from_pretrained(directory);
  const task = isEncoderDecoder ? "text2text-generation" : "text-generation";
  const generator = await pipeline(task, directory, { dtype: "fp32" });
  const isChat = !isEncoderDecoder && Boolean(generator.tokenizer.chat_template);
  const inputs = isChat ? prompts.map((content) => [{ role: "user", content }]) : prompts;
  const outputs = (await generator(inputs, options)).flat();
  return outputs.map(({ generated_text: text }) => (isChat ? text.at(-1).content : text));
}

const list = { type: "string", multiple: true, default: [] };
const { values, positionals } = parseArgs({
  allowPositionals: true,
  options: { prompt: list, audio: list, expect: list, tokens: { type: "string", default: "64" } },
});
if (positionals.length !== 1 || values.prompt.length > 0 === values.audio.length > 0) {
  console.error("usage: run.js DIRECTORY (--prompt TEXT | --audio CLIP.wav)... [--expect TEXT]... [--tokens N]");
  process.exit(2);
}

env.allowRemoteModels = false;
const directory = path.resolve(positionals[0]);
const options = { max_new_tokens: Number(values.tokens), do_sample: false };
const texts = values.audio.length
  ? await transcribeClips(directory, values.audio, options)
  : await generateTexts(directory, values.prompt, options);

console.log(`transformers.js ${env.version}, Node.js ${process.versions.node}`);
for (const text of texts) console.log(JSON.stringify(text));
const missing = values.expect.filter((expected, index) => !texts[index]?.includes(expected));
for (const expected of missing) console.error(`MISSED the output lacks ${JSON.stringify(expected)}`);
process.exitCode = missing.length ? 1 : 0;
