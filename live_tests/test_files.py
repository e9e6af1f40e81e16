"""A real vision model is shown images, through each of the four protocols that Ollama serves."""

from difflib import SequenceMatcher
from io import BytesIO

import pytest
from PIL import ExifTags, Image, ImageDraw

from agents_sync import Agent, File, ProviderError
from agents_sync.model import LlmRequest, Message, ToolCall, ToolResult
from support.files import PNG, png, sample
from support.provider_server import client_for

# The limit covers the download.
pytestmark = [pytest.mark.live, pytest.mark.timeout(900)]

QUESTION = "What colour is this image? Answer in one word."
# A server may drop an image without a word, and a model may guess. So the prompt is counted too.
IMAGE_TOKENS = 16
COLOURS = {"red": (255, 0, 0), "green": (0, 160, 0), "blue": (0, 0, 255)}


@pytest.mark.parametrize(
    ("protocol", "colour"),
    [("ollama", "red"), ("openai", "green"), ("openai-responses", "blue"), ("anthropic", "red")],
)
def test_an_image_from_a_user_and_from_a_tool(vision_model, protocol, colour):
    model = client_for(protocol, vision_model.url, vision_model.model, temperature=0, max_tokens=16)
    image = File(png(COLOURS[colour], 64), "image/png")

    def prompt_tokens(*files):
        call = Message("assistant", (ToolCall("c1", "look"),))
        result = Message("tool", (ToolResult("c1", "look", "Here.", files=files),))
        request = LlmRequest((Message.user(QUESTION), call, result))
        return model.chat(request).usage.input_tokens

    assert colour in Agent("live", model=model).invoke(QUESTION, attachments=[image]).lower()
    # Chat Completions adds a line that names the call, which must not pass for the image.
    added = IMAGE_TOKENS * (2 if protocol == "openai" else 1)
    assert prompt_tokens(image) >= prompt_tokens() + added


def test_a_turned_photo_is_read_once_it_is_upright(vision_model):
    """Its pixels are on their side and mirrored, and only its EXIF says so."""
    model = client_for("ollama", vision_model.url, vision_model.model, temperature=0, max_tokens=12)
    agent = Agent("live", model=model, allow_cut_off=True)

    def likeness(orientation):
        """How near the word that it reads is to the right one. So small a model misspells."""
        sign, exif = Image.new("RGB", (512, 512), "white"), Image.Exif()
        ImageDraw.Draw(sign).text((256, 256), "MILK", "black", anchor="mm", font_size=100)
        exif[ExifTags.Base.Orientation] = orientation
        sign.transpose(Image.Transpose.TRANSPOSE).save(saved := BytesIO(), "JPEG", exif=exif)
        word = agent.invoke("What word is written here?", attachments=[File(saved.getvalue())])
        return SequenceMatcher(None, "milk", word.lower().strip(" .")).ratio()

    assert likeness(orientation=5) > 0.7 > likeness(orientation=1)
    colour = agent.invoke(QUESTION, attachments=[File(sample("photo.heic"))]).lower()
    assert "red" in colour or "blue" in colour  # It is half of each.


def test_ollama_is_not_left_to_drop_the_image_for_a_model_with_no_vision(small_model):
    agent = Agent("live", model=client_for("ollama", small_model.url, small_model.model))
    with pytest.raises(ProviderError, match="has no vision"):
        agent.invoke(QUESTION, attachments=[PNG])
