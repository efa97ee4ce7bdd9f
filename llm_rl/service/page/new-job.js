import { api, byId, showMessage } from "./common.js";

const [dialog, form, errorBox] = ["dialog", "job", "job-trouble"].map(byId);
const fields = form.elements;
const UPLOAD = "upload";
const FILES = ["training_file", "validation_file"];
const REWARDS = [
  ["The final answer equals the answer column (math)", { type: "math" }],
  ["The reply is exactly the answer column", { type: "string_check", operation: "eq" }],
  ["The reply contains the answer column, in any case", { type: "string_check", operation: "ilike" }],
];

function fill(select, options) {
  const chosen = select.value;
  select.replaceChildren(...options.map(([label, value]) => new Option(label, value)));
  if (options.some(([, value]) => value === chosen) && chosen) select.value = chosen;
}

function showUploads() {
  for (const name of FILES) {
    const input = fields[`${name}_upload`];
    input.hidden = fields[name].value !== UPLOAD;
    input.required = !input.hidden;
  }
}

// Returns the id of the file chosen in this field, after uploading it if it is new.
async function fileId(name) {
  const select = fields[name];
  if (select.value === UPLOAD) {
    const body = new FormData();
    body.append("purpose", "fine-tune");
    body.append("file", fields[`${name}_upload`].files[0]);
    const file = await api("files", { method: "POST", body });
    select.append(new Option(file.filename, file.id, false, true)); // a second try need not upload it again
    showUploads();
  }
  return select.value || null;
}

// Opens the New job dialog. It calls onStarted with the job once the service has accepted it.
export async function askForJob(onStarted) {
  const [offers, files] = await Promise.all([api("offers"), api("files")]);
  const uploads = files.data.filter((file) => file.purpose !== "fine-tune-results").map((file) => [file.filename, file.id]);
  const rewards = [...REWARDS, ...offers.rewards.map((name) => [name, { type: "python", function: name }])];
  fill(fields.model, offers.models.toSorted().map((name) => [name, name]));
  fill(fields.training_file, [["Upload a file", UPLOAD], ...uploads]);
  fill(fields.validation_file, [["None", ""], ["Upload a file", UPLOAD], ...uploads]);
  fill(fields.reward, [...rewards.map(([label, reward]) => [label, JSON.stringify(reward)]), ["The recipe's own", ""]]);
  fill(fields.recipe, [["Suited to this machine", ""], ...offers.recipes.map((name) => [`The recipe ${name}`, name])]);
  showUploads();
  showMessage(errorBox, null);
  dialog.showModal();
  form.onsubmit = async (event) => {
    event.preventDefault();
    fields.start.disabled = true;
    try {
      const body = {
        model: fields.model.value,
        training_file: await fileId("training_file"),
        validation_file: await fileId("validation_file"),
        suffix: fields.suffix.value.trim() || null,
        recipe: fields.recipe.value || null,
        rewards: fields.reward.value ? [JSON.parse(fields.reward.value)] : null,
        overrides: fields.overrides.value.split("\n").map((line) => line.trim()).filter(Boolean),
      };
      onStarted(await api("fine_tuning/jobs", { method: "POST", body }));
      dialog.close();
    } catch (error) {
      showMessage(errorBox, error.message);
    }
    fields.start.disabled = false;
  };
}

form.onchange = showUploads;
fields.recipe.onchange = () => {
  const isUntouched = ["", fields.reward.options[0].value].includes(fields.reward.value);
  if (isUntouched) fields.reward.value = fields.recipe.value ? "" : fields.reward.options[0].value;
};
fields.close.onclick = () => dialog.close();
