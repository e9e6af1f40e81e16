// What the server says of the application and its routes. See `PageFiles` in files.py.

export const settings = JSON.parse(document.body.dataset.settings);
