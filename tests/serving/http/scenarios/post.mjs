// Posts a file with fetch, and prints the reply and its status.
import { readFileSync } from "node:fs";

const [file, token, url] = process.argv.slice(2);
const reply = await fetch(url, {
  method: "POST",
  headers: { authorization: `Bearer ${token}` },
  body: readFileSync(file, "utf8"),
});
console.log(JSON.stringify(await reply.json()), reply.status);
